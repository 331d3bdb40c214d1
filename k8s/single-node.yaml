# Training on one node. Edit the settings and the image, then: kubectl apply -f k8s/single-node.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: dreamfleet-single
immutable: true # a pod that restarts must continue the same run
data:
  settings.yaml: |
    # Any setting of `dreamfleet train --help`. This is a LoRA for FLUX.1 dev.
    pretrained_model_name_or_path: black-forest-labs/FLUX.1-dev
    instance_data_dir: s3://my-bucket/photos/dog
    instance_prompt: a photo of sks dog
    output_dir: s3://my-bucket/runs/dog-lora
    method: lora
---
apiVersion: batch/v1
kind: Job
metadata:
  name: dreamfleet-single
spec:
  backoffLimit: 3 # crashes
  podFailurePolicy:
    rules:
      # A drain, a preemption or a lost node.
      - { action: Ignore, onPodConditions: [{ type: DisruptionTarget, status: "True" }] }
      # Stopped by a signal: the next pod continues from the last checkpoint.
      - { action: Ignore, onExitCodes: { operator: In, values: [75] } }
      # Bad input, which no retry mends.
      - { action: FailJob, onExitCodes: { operator: In, values: [2] } }
  template:
    metadata:
      labels:
        app.kubernetes.io/name: dreamfleet
        app.kubernetes.io/instance: dreamfleet-single
    spec:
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
          image: registry.example.com/team/dreamfleet:0.1.0
          args: [train, --config, /etc/dreamfleet/settings.yaml]
          env:
            - { name: DREAMFLEET_OUTCOME_FILE, value: /dev/termination-log }
          envFrom:
            - secretRef: { name: dreamfleet-s3, optional: true }
            - secretRef: { name: dreamfleet-hub, optional: true }
            - secretRef: { name: dreamfleet-wandb, optional: true }
          resources: # one worker starts for each GPU
            requests: { cpu: "4", memory: 32Gi, ephemeral-storage: 60Gi }
            limits: { nvidia.com/gpu: 1 }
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
        - { name: settings, configMap: { name: dreamfleet-single } }
        - { name: scratch, emptyDir: {} } # the model, caches, and checkpoints on their way to the bucket
        - { name: shm, emptyDir: { medium: Memory } } # NCCL needs more than the default 64 MiB
---
# The workers' sockets have no authentication, and nothing outside the pod needs them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dreamfleet-single
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: dreamfleet
      app.kubernetes.io/instance: dreamfleet-single
  policyTypes: [Ingress]
