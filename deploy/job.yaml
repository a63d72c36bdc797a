# Three instances that share one migration. docs/migrations.md says how to make the ConfigMap and the Secret.
apiVersion: batch/v1
kind: Job
metadata:
  name: legacy-migration
spec:
  # No instance exits with 0 by itself before the whole migration has finished.
  parallelism: 3
  completions: 3
  backoffLimit: 10
  podFailurePolicy:
    rules:
      # An evicted pod is replaced, and does not count as a failure.
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
      # Another try would not mend a bad descriptor (2). With 3 the migration has finished, and dead letters wait.
      - action: FailJob
        onExitCodes:
          containerName: mightyetl
          operator: In
          values: [2, 3]
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      # Longer than `limits.stop_timeout`, so that a stopped instance commits.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: mightyetl
          # Built from the Dockerfile here. Put the name that your cluster pulls it by.
          image: mightyetl:0.1.0
          args: [run, /pipeline/pipeline.yaml]
          envFrom:
            - secretRef:
                name: legacy-migration
          resources:
            requests: { cpu: "1", memory: 256Mi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: scratch, mountPath: /pipeline }
            - { name: descriptor, mountPath: /pipeline/pipeline.yaml, subPath: pipeline.yaml, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: descriptor
          configMap:
            name: legacy-migration
        - { name: scratch, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
