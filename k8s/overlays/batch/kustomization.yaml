# Many runs, on pods of one GPU that each take runs until none is left: kubectl apply -k k8s/overlays/batch
# The runs are in runs.yaml. To scale: kubectl patch job dreamfleet -p '{"spec": {"parallelism": 16}}'
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]

configMapGenerator:
  - name: dreamfleet
    behavior: replace
    files: [runs.yaml]
    options: { disableNameSuffixHash: true, immutable: true }

patches:
  - target: { kind: Job }
    patch: |
      - { op: replace, path: /spec/parallelism, value: 4 } # the number of pods
      - { op: replace, path: /spec/backoffLimit, value: 20 } # a run that kills its pod is set aside at the sixth start
      - { op: remove, path: /spec/completions }
      - { op: remove, path: /spec/completionMode }
      - { op: remove, path: /spec/template/spec/subdomain }
      - { op: test, path: /spec/template/spec/containers/0/env/0/name, value: DREAMFLEET_NUM_MACHINES }
      - { op: remove, path: /spec/template/spec/containers/0/env/0 }
      - { op: replace, path: /spec/template/spec/containers/0/args, value: [batch, /etc/dreamfleet/runs.yaml] }
      - op: replace
        path: /spec/template/spec/containers/0/resources
        value:
          requests: { cpu: "4", memory: 32Gi, ephemeral-storage: 100Gi }
          limits: { nvidia.com/gpu: 1 }
  # The pods never speak to each other.
  - target: { kind: NetworkPolicy }
    patch: |
      - { op: remove, path: /spec/ingress }
  - target: { kind: Service }
    patch: |
      { $patch: delete, apiVersion: v1, kind: Service, metadata: { name: dreamfleet } }
