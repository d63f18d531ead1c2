# A Prometheus rule file. e2e/cluster/alerts/ tests each rule.
groups:
  - name: gpuslice-pods
    rules:
      # The second half catches a pod that had run out by its first scrape, whose counter is never seen to rise.
      - alert: GpuslicePodOutOfMemory
        expr: |
          sum by (namespace, pod) (increase(gpuslice_pod_refusals_total[10m])) > 0
          or (
            max by (namespace, pod) (max_over_time(gpuslice_pod_refusals_total[10m])) > 0
            unless max by (namespace, pod) (last_over_time(gpuslice_pod_refusals_total[1h] offset 10m))
          )
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} ran out of GPU memory."
          description: "`kubectl describe pod` says why. The pod's dashboard suggests a budget."
      - alert: GpuslicePodOverBudget
        expr: max by (namespace, pod, card) (gpuslice_pod_over_budget) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} holds more than its limit on {{ $labels.card }}."
          description: Its neighbours may run out. Delete it, or set the chart's node.audit.evict.
      - alert: GpuslicePodUnenforced
        expr: max by (namespace, pod) (gpuslice_pod_unenforced) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} uses a card without the shim."
          description: Nothing holds it to its budget. Run `gpuslice doctor` in it.
      - alert: GpuslicePodWaitsForMemory
        expr: |
          sum by (namespace, pod) (rate(gpuslice_pod_wait_seconds_total[5m]) + rate(gpuslice_pod_wake_seconds_total[5m]))
          > 0.25
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} spends much of its time waiting for GPU memory."
          description: Its processes keep moving each other, or it waits to borrow. A larger budget would make it faster.
      - alert: GpusliceLoansReturnSlowly
        expr: |
          sum by (namespace, pod) (increase(gpuslice_pod_return_seconds_total[15m]))
          / sum by (namespace, pod) (increase(gpuslice_pod_returns_total[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} waits over 5 s for GPU memory that it has lent."
          description: Its borrowers park slowly or are stuck. To stop lending, annotate it with gpuslice.io/lend=false.

  - name: gpuslice-cards
    rules:
      - alert: GpusliceCardUnhealthy
        expr: min by (node, card) (gpuslice_card_healthy) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.card }} on {{ $labels.node }} is unhealthy."
          description: It takes no new pods until it recovers. The node plugin's log says why.
      - alert: GpusliceStrangerOnCard
        expr: max by (node, card) (gpuslice_card_stranger_bytes) > 256 * 2^20
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Processes with no budget hold {{ $value | humanize1024 }}B of {{ $labels.card }} on {{ $labels.node }}."
          description: The card offers that much less, and its pods may run out. Find them with `nvidia-smi` on the node.
      - alert: GpusliceBorrowersWait
        expr: max by (node, card) (avg_over_time(gpuslice_card_waiting_borrowers[15m])) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Borrowers on {{ $labels.card }} of {{ $labels.node }} wait for a turn most of the time."
          description: Its busy pods do not fit together. Raise their gpuslice.io/memory, so that they are placed apart.

  - name: gpuslice-parts
    rules:
      - alert: GpusliceNodePluginDown
        expr: max by (node) (up{app_kubernetes_io_name="gpuslice", app_kubernetes_io_component="node"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The node plugin on {{ $labels.node }} does not answer."
          description: Running pods keep their limits, but no new one starts there and nothing audits them.
      - alert: GpusliceNodeOffersNothing
        expr: max by (node) (gpuslice_node_offering_cards) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} offers no card."
          description: The node plugin's log says why.
      - alert: GpusliceNoCards
        expr: absent(gpuslice_node_offering_cards > 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No node offers a card.
          description: Pods with a budget stay Pending. Check that the nodes have the labels in the chart's node.nodeSelector.
      - alert: GpuslicePodsWithoutBudget
        expr: max(gpuslice_unpatched_pods) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Some annotated pods were created without the webhook, and have no budget.
          description: Create them again. Each has an event with the reason GpuBudgetMissing.
      - alert: GpusliceNoLeader
        expr: absent(gpuslice_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No controller leads.
          description: Pods with a budget stay Pending or are refused. Look at the Deployment gpuslice-controller.
      - alert: GpusliceCertificateExpiring
        expr: min(gpuslice_certificate_expiry_timestamp_seconds) - time() < 7 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The webhooks' certificate expires within a week.
          description: Annotated pods are refused after that. The controller's log, or cert-manager's, says why it is not renewed.

  - name: gpuslice-engine
    rules:
      - alert: GpusliceEngineRestarting
        expr: sum by (namespace, pod) (increase(gpuslice_engine_restarts_total[15m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "The executor of {{ $labels.namespace }}/{{ $labels.pod }} keeps dying."
          description: The log of the pod's gpuslice container says why.
      - alert: GpusliceEngineFailing
        expr: |
          sum by (namespace, pod, model) (rate(gpuslice_engine_requests_total{outcome!="ok"}[5m]))
          / sum by (namespace, pod, model) (rate(gpuslice_engine_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} in {{ $labels.namespace }}/{{ $labels.pod }} fails or refuses {{ $value | humanizePercentage }} of its requests."
          description: The engine's dashboard tells errors from overload.
