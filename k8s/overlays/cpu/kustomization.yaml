# A try-out that needs no GPU, model, photos or bucket: the pods meet, check their nodes and time an all-reduce.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]

patches:
  - target: { kind: Job }
    patch: |
      - op: replace
        path: /spec/template/spec/containers/0/args
        value: [doctor] # to train a miniature model too, add: --train, --output_dir, s3://my-bucket/trial
      - op: replace
        path: /spec/template/spec/containers/0/resources
        value: { requests: { cpu: 500m, memory: 2Gi } }
