apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: dreamfleet
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    torch: {}
  template:
    spec: {} # the JobSet goes here
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: dreamfleet
spec:
  runtimeRef: { kind: TrainingRuntime, name: dreamfleet }
  trainer:
    numNodes: 2 # the base's node count goes here
