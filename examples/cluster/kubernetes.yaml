# Two nodes of eight GPUs as a plain Kubernetes Job:  kubectl apply -f kubernetes.yaml
# It needs an image with swift_rl installed, and a ReadWriteMany claim called `shared`.
apiVersion: v1
kind: Service
metadata:
  name: grpo
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: grpo
---
apiVersion: batch/v1
kind: Job
metadata:
  name: grpo
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 6
  # A new pod waits until the old one has saved, and a preemption is no failure.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
      - action: Ignore
        onExitCodes: {operator: In, values: [143]}
  template:
    spec:
      subdomain: grpo
      restartPolicy: Never
      # Time to finish the update that is under way, and to save.
      terminationGracePeriodSeconds: 600
      containers:
        - name: trainer
          image: swift-rl:latest
          # No shell in between, so that SIGTERM reaches the launcher.
          command: [megatron, rlhf]
          args:
            - --rlhf_type=grpo
            - --model=/shared/models/Qwen2.5-7B-Instruct
            - --dataset=/shared/data/train.jsonl
            - --reward_funcs=accuracy
            - --global_batch_size=512
            - --num_generations=8
            - --max_completion_length=2048
            - --lr=1e-6
            - --output_dir=/shared/runs/grpo
            - --save_steps=50
            - --save_total_limit=3
            - --async_save=true
            - --resume_from_checkpoint=auto
          env:
            - {name: NNODES, value: "2"}
            - {name: NPROC_PER_NODE, value: "8"}
            - {name: MASTER_ADDR, value: grpo-0.grpo}
            - {name: GLOO_SOCKET_IFNAME, value: eth0}
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            # `--dry_run true` estimates a node's memory.
            requests: {cpu: 32, memory: 160Gi}
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shared
          persistentVolumeClaim: {claimName: shared}
        # NCCL needs more than a container's 64 MiB.
        - name: shm
          emptyDir: {medium: Memory}
