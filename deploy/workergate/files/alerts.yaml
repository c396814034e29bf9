groups:
  - name: workergate
    rules:
      - alert: WorkergateModelHasNoWorker
        expr: |
          max by (namespace, model) (workergate_gateway_workers_needed) > 0
            and max by (namespace, model) (workergate_gateway_workers) == 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} is asked for, and has no ready worker"
      - alert: WorkergateModelOverloaded
        expr: |
          max by (namespace, model) (workergate_gateway_demand_workers)
            / (max by (namespace, model) (workergate_gateway_workers) > 0) > 0.95
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} has as much demand as its workers can serve, or more"
      - alert: WorkergateRequestsFail
        expr: |
          sum by (namespace, model) (rate(workergate_gateway_requests_total{status=~"5.."}[5m]))
            / sum by (namespace, model) (rate(workergate_gateway_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} fail"
      - alert: WorkergateWorkerNotReady
        expr: workergate_ready == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pod }} holds its GPUs, and takes no requests; its /status says why"
