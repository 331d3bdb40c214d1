# Photos and output on a volume, in place of a bucket. With several nodes it must be ReadWriteMany.
# The claim is yours to make, so that `kubectl delete -k` can never take the results with it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]

configMapGenerator:
  - name: dreamfleet
    behavior: replace
    files: [settings.yaml]
    options: { disableNameSuffixHash: true, immutable: true }

patches:
  - target: { kind: Job }
    patch: |
      - op: add
        path: /spec/template/spec/volumes/-
        value: { name: data, persistentVolumeClaim: { claimName: dreamfleet-data } }
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: { name: data, mountPath: /data }
      # Makes a new volume writable. For one that has an owner already, give that owner's group.
      - { op: add, path: /spec/template/spec/securityContext/fsGroup, value: 1000 }
      - { op: add, path: /spec/template/spec/securityContext/fsGroupChangePolicy, value: OnRootMismatch }
