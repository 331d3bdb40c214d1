apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: dreamfleet
spec:
  network:
    enableDNSHostnames: true
    publishNotReadyAddresses: true
  failurePolicy:
    maxRestarts: 3 # crashes
    rules:
      - { name: badInput, action: FailJobSet, onJobFailureReasons: [PodFailurePolicy] }
  replicatedJobs:
    - name: node
      replicas: 1
      template:
        spec: {} # the base's Job goes here
