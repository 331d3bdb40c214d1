apiVersion: batch/v1
kind: Job
metadata:
  name: dreamfleet
spec:
  completions: 2 # the number of nodes
  parallelism: 2 # wiring.yaml keeps this equal to it
  completionMode: Indexed
  backoffLimit: 3 # crashes, over all pods
  podFailurePolicy:
    rules:
      # A drain, a preemption or a lost node.
      - { action: Ignore, onPodConditions: [{ type: DisruptionTarget, status: "True" }] }
      # Stopped by a signal or a lost peer: the next pod continues from the last checkpoint.
      - { action: Ignore, onExitCodes: { operator: In, values: [75] } }
      # Bad input, which no retry mends.
      - { action: FailJob, onExitCodes: { operator: In, values: [2] } }
  template:
    metadata:
      labels:
        app.kubernetes.io/name: dreamfleet
        app.kubernetes.io/instance: dreamfleet
    spec:
      subdomain: dreamfleet
      restartPolicy: Never
      terminationGracePeriodSeconds: 600 # to save a checkpoint and upload it
      automountServiceAccountToken: false
      enableServiceLinks: false # a Service named dreamfleet-* would inject variables that read as settings
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: node
          image: dreamfleet
          args: [train, --config, /etc/dreamfleet/settings.yaml]
          env:
            - { name: DREAMFLEET_NUM_MACHINES, value: "2" } # wiring.yaml sets this too
            - { name: DREAMFLEET_OUTCOME_FILE, value: /dev/termination-log }
          envFrom:
            - secretRef: { name: dreamfleet-s3, optional: true }
            - secretRef: { name: dreamfleet-hub, optional: true }
            - secretRef: { name: dreamfleet-wandb, optional: true }
          resources: # of each node; one worker starts for each GPU
            requests: { cpu: "32", memory: 256Gi, ephemeral-storage: 200Gi }
            limits: { nvidia.com/gpu: 8 }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - { name: settings, mountPath: /etc/dreamfleet, readOnly: true }
            - { name: scratch, mountPath: /tmp }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - { name: settings, configMap: { name: dreamfleet } }
        - { name: scratch, emptyDir: {} } # the model, caches, and checkpoints on their way to the bucket
        - { name: shm, emptyDir: { medium: Memory } } # NCCL needs more than the default 64 MiB
