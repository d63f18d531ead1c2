# promtool tests of the alerts about pods. test_alerts.py runs them.
rule_files: [../../../charts/gpuslice/monitoring/alerts.yaml]
tests:
  - name: a refusal fires for ten minutes, also if it came before the first scrape or the pod is gone
    interval: 1m
    input_series:
      - {series: 'gpuslice_pod_refusals_total{namespace="n", pod="rises"}', values: 0x19 1x20}
      - {series: 'gpuslice_pod_refusals_total{namespace="n", pod="brief"}', values: _x20 3 stale}
      - {series: 'gpuslice_pod_refusals_total{namespace="n", pod="content"}', values: _x20 0x20}
      - {series: 'gpuslice_pod_refusals_total{namespace="n", pod="long-ago"}', values: 7x40}
      # Its plugin is away for a while, and comes back under another address.
      - {series: 'gpuslice_pod_refusals_total{namespace="n", pod="moved", instance="a"}', values: 7x12 stale}
      - {series: 'gpuslice_pod_refusals_total{namespace="n", pod="moved", instance="b"}', values: _x20 7x20}
    alert_rule_test:
      - {alertname: GpuslicePodOutOfMemory, eval_time: 19m}
      - alertname: GpuslicePodOutOfMemory
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "n", pod: rises}
            exp_annotations:
              summary: n/rises ran out of GPU memory.
              description: &advice "`kubectl describe pod` says why. The pod's dashboard suggests a budget."
          - exp_labels: {severity: warning, namespace: "n", pod: brief}
            exp_annotations: {summary: n/brief ran out of GPU memory., description: *advice}
      - {alertname: GpuslicePodOutOfMemory, eval_time: 31m}

  - name: a lasting excess fires, and a passing one does not
    interval: 30s
    input_series:
      - {series: 'gpuslice_pod_over_budget{namespace="n", pod="lasting", card="GPU-1"}', values: 0 1x9}
      - {series: 'gpuslice_pod_over_budget{namespace="n", pod="passing", card="GPU-1"}', values: 0x3 1 0x5}
    alert_rule_test:
      - alertname: GpuslicePodOverBudget
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: "n", pod: lasting, card: GPU-1}
            exp_annotations:
              summary: n/lasting holds more than its limit on GPU-1.
              description: Its neighbours may run out. Delete it, or set the chart's node.audit.evict.

  - name: a pod without the shim fires after five minutes
    interval: 1m
    input_series:
      - {series: 'gpuslice_pod_unenforced{namespace="n", pod="static"}', values: 1x9}
      - {series: 'gpuslice_pod_unenforced{namespace="n", pod="held"}', values: 0x9}
    alert_rule_test:
      - {alertname: GpuslicePodUnenforced, eval_time: 4m}
      - alertname: GpuslicePodUnenforced
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "n", pod: static}
            exp_annotations:
              summary: n/static uses a card without the shim.
              description: Nothing holds it to its budget. Run `gpuslice doctor` in it.

  - name: waits and wakes count together
    interval: 1m
    input_series:
      - {series: 'gpuslice_pod_wait_seconds_total{namespace="n", pod="tight"}', values: 0+10x30}
      - {series: 'gpuslice_pod_wake_seconds_total{namespace="n", pod="tight"}', values: 0+10x30}
      - {series: 'gpuslice_pod_wait_seconds_total{namespace="n", pod="easy"}', values: 0+10x30}
      - {series: 'gpuslice_pod_wake_seconds_total{namespace="n", pod="easy"}', values: 0x30}
    alert_rule_test:
      - alertname: GpuslicePodWaitsForMemory
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: info, namespace: "n", pod: tight}
            exp_annotations:
              summary: n/tight spends much of its time waiting for GPU memory.
              description: Its processes keep moving each other, or it waits to borrow. A larger budget would make it faster.

  - name: slow returns fire, and quick ones or none do not
    interval: 1m
    input_series:
      - {series: 'gpuslice_pod_returns_total{namespace="n", pod="slow"}', values: 0+1x20}
      - {series: 'gpuslice_pod_return_seconds_total{namespace="n", pod="slow"}', values: 0+8x20}
      - {series: 'gpuslice_pod_returns_total{namespace="n", pod="quick"}', values: 0+20x20}
      - {series: 'gpuslice_pod_return_seconds_total{namespace="n", pod="quick"}', values: 0+10x20}
      - {series: 'gpuslice_pod_returns_total{namespace="n", pod="none"}', values: 0x20}
      - {series: 'gpuslice_pod_return_seconds_total{namespace="n", pod="none"}', values: 0x20}
    alert_rule_test:
      - alertname: GpusliceLoansReturnSlowly
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "n", pod: slow}
            exp_annotations:
              summary: n/slow waits over 5 s for GPU memory that it has lent.
              description: Its borrowers park slowly or are stuck. To stop lending, annotate it with gpuslice.io/lend=false.
