# The rendezvous and NCCL's sockets have no authentication, so only the job's own pods may connect.
# No port is named because NCCL picks its ports at random.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dreamfleet
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: dreamfleet
      app.kubernetes.io/instance: dreamfleet
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: dreamfleet
              app.kubernetes.io/instance: dreamfleet
