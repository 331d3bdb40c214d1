# Gives the pods their DNS names. They must find each other while they start, so unready pods are published too.
apiVersion: v1
kind: Service
metadata:
  name: dreamfleet
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: dreamfleet
    app.kubernetes.io/instance: dreamfleet
