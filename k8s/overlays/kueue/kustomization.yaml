# Kueue holds the job back until its quota has room for all the pods at once. The ClusterQueue must cover cpu, memory,
# ephemeral-storage, nvidia.com/gpu and, with the infiniband overlay, rdma/ib, or the job waits for ever.
# docs/kubernetes.md has such a queue.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]

labels:
  - pairs:
      kueue.x-k8s.io/queue-name: user-queue # your LocalQueue

sortOptions: { order: fifo } # keeps the order of the overlay below, if there is one
