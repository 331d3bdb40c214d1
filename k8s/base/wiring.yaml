# Copies the Job's node count and name to every other place that needs them. There is nothing to edit here.
- source: { kind: Job, fieldPath: spec.completions }
  targets:
    - select: { kind: Job }
      fieldPaths:
        - spec.parallelism
        - spec.template.spec.containers.0.env.[name=DREAMFLEET_NUM_MACHINES].value

- source: { kind: Job, fieldPath: metadata.name }
  targets:
    - select: { kind: Job }
      fieldPaths:
        - spec.template.metadata.labels.[app.kubernetes.io/instance]
        - spec.template.spec.subdomain
        - spec.template.spec.volumes.[name=settings].configMap.name
    - select: { kind: Service }
      fieldPaths:
        - spec.selector.[app.kubernetes.io/instance]
    - select: { kind: NetworkPolicy }
      fieldPaths:
        - spec.podSelector.matchLabels.[app.kubernetes.io/instance]
        - spec.ingress.0.from.0.podSelector.matchLabels.[app.kubernetes.io/instance]
