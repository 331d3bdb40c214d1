# Kubeflow Trainer 2: the JobSet becomes a TrainingRuntime, and a TrainJob runs it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../jobset, trainer.yaml]

patches:
  - target: { kind: JobSet }
    patch: |
      # The JobSet is only a template now.
      - { op: add, path: /metadata/annotations/config.kubernetes.io~1local-config, value: "true" }
      - op: add
        path: /spec/replicatedJobs/0/template/metadata
        value: { labels: { trainer.kubeflow.org/trainjob-ancestor-step: trainer } }
      # Trainer tells each pod where it is, in PET_* variables, and names the Service after the TrainJob.
      - op: test
        path: /spec/replicatedJobs/0/template/spec/template/spec/containers/0/env/0/name
        value: DREAMFLEET_NUM_MACHINES
      - { op: remove, path: /spec/replicatedJobs/0/template/spec/template/spec/containers/0/env/0 }
      - { op: remove, path: /spec/replicatedJobs/0/template/spec/template/spec/subdomain }

replacements:
  - source: { kind: JobSet, fieldPath: spec }
    targets: [{ select: { kind: TrainingRuntime }, fieldPaths: [spec.template.spec] }]
  - source: { kind: JobSet, fieldPath: spec.replicatedJobs.0.template.spec.completions }
    targets: [{ select: { kind: TrainJob }, fieldPaths: [spec.trainer.numNodes] }]
  - source: { kind: JobSet, fieldPath: metadata.name }
    targets:
      - { select: { kind: TrainingRuntime }, fieldPaths: [metadata.name] }
      - { select: { kind: TrainJob }, fieldPaths: [metadata.name, spec.runtimeRef.name] }

sortOptions: { order: fifo } # Trainer refuses a TrainJob whose runtime does not exist yet
