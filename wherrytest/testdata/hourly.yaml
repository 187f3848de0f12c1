apiVersion: batch/v1
kind: CronJob
metadata: {name: hourly, namespace: jobs}
spec:
  schedule: "@every 1h"
  successfulJobsHistoryLimit: 10
  jobTemplate:
    spec:
      template:
        spec:
          restartPolicy: Never
          containers: [{name: work, image: "work:1"}]
---
apiVersion: v1
kind: Namespace
metadata: {name: jobs}
