# The same Job inside a JobSet, which restarts all the pods together after a crash.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base, jobset.yaml]

patches:
  - target: { kind: Job }
    patch: |
      # The Job is only a template now.
      - { op: add, path: /metadata/annotations/config.kubernetes.io~1local-config, value: "true" }
      - { op: replace, path: /spec/backoffLimit, value: 0 }
  # A JobSet makes its own Service.
  - target: { kind: Service }
    patch: "{ $patch: delete, apiVersion: v1, kind: Service, metadata: { name: any } }"

replacements:
  - source: { kind: Job, fieldPath: spec }
    targets: [{ select: { kind: JobSet }, fieldPaths: [spec.replicatedJobs.0.template.spec] }]
  - source: { kind: Job, fieldPath: metadata.name }
    targets: [{ select: { kind: JobSet }, fieldPaths: [metadata.name] }]
