# Training on several nodes: kubectl apply -k k8s/base
# The settings are in settings.yaml; the number of nodes and the size of each are in job.yaml.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

images:
  - { name: dreamfleet, newName: registry.example.com/team/dreamfleet, newTag: 0.1.0 }

# Give each job its own, to run several in one namespace.
# nameSuffix: -dog

resources:
  - job.yaml
  - service.yaml
  - network-policy.yaml

configMapGenerator:
  - name: dreamfleet
    files: [settings.yaml]
    # A pod that restarts must read the settings that its peers did.
    options: { disableNameSuffixHash: true, immutable: true }

replacements:
  - path: wiring.yaml
