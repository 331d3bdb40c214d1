# InfiniBand or RoCE. NCCL must lock its buffers in memory, which takes IPC_LOCK, and Kubernetes gives added
# capabilities only to root: the namespace must be at the Pod Security level `privileged`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]

patches:
  - target: { kind: Job }
    patch: |
      # rdma/ib, or whatever your RDMA device plugin calls its resource. ~1 stands for the slash.
      - { op: add, path: /spec/template/spec/containers/0/resources/limits/rdma~1ib, value: 1 }
      - { op: add, path: /spec/template/spec/containers/0/securityContext/capabilities/add, value: [IPC_LOCK] }
      - { op: replace, path: /spec/template/spec/securityContext/runAsNonRoot, value: false }
      - { op: add, path: /spec/template/spec/securityContext/runAsUser, value: 0 }
