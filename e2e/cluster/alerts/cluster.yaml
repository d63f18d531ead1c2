# promtool tests of the alerts about cards and gpuslice's own parts. test_alerts.py runs them.
rule_files: [../../../charts/gpuslice/monitoring/alerts.yaml]
tests:
  - name: a sick card fires alone, until it recovers
    interval: 1m
    input_series:
      - {series: 'gpuslice_card_healthy{node="a", card="GPU-1"}', values: 1 0x4 1x4}
      - {series: 'gpuslice_card_healthy{node="a", card="GPU-2"}', values: 1x10}
    alert_rule_test:
      - alertname: GpusliceCardUnhealthy
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, node: a, card: GPU-1}
            exp_annotations:
              summary: GPU-1 on a is unhealthy.
              description: It takes no new pods until it recovers. The node plugin's log says why.
      - {alertname: GpusliceCardUnhealthy, eval_time: 7m}

  - name: a large stranger fires, and a small one does not
    interval: 1m
    input_series:
      - {series: 'gpuslice_card_stranger_bytes{node="a", card="GPU-1"}', values: 2147483648x20}
      - {series: 'gpuslice_card_stranger_bytes{node="a", card="GPU-2"}', values: 8388608x20}
    alert_rule_test:
      - alertname: GpusliceStrangerOnCard
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, node: a, card: GPU-1}
            exp_annotations:
              summary: Processes with no budget hold 2GiB of GPU-1 on a.
              description: The card offers that much less, and its pods may run out. Find them with `nvidia-smi` on the node.

  - name: borrowers that always wait fire, and a short queue does not
    interval: 1m
    input_series:
      - {series: 'gpuslice_card_waiting_borrowers{node="a", card="GPU-1"}', values: 1x30}
      - {series: 'gpuslice_card_waiting_borrowers{node="a", card="GPU-2"}', values: 0x10 2x2 0x17}
    alert_rule_test:
      - alertname: GpusliceBorrowersWait
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, node: a, card: GPU-1}
            exp_annotations:
              summary: Borrowers on GPU-1 of a wait for a turn most of the time.
              description: Its busy pods do not fit together. Raise their gpuslice.io/memory, so that they are placed apart.

  - name: a silent plugin fires, and another silent target does not
    interval: 1m
    input_series:
      - {series: 'up{app_kubernetes_io_name="gpuslice", app_kubernetes_io_component="node", node="a"}', values: 0x9}
      - {series: 'up{app_kubernetes_io_name="gpuslice", app_kubernetes_io_component="node", node="b"}', values: 1x9}
      - {series: 'up{app_kubernetes_io_name="other", app_kubernetes_io_component="node", node="c"}', values: 0x9}
    alert_rule_test:
      - alertname: GpusliceNodePluginDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, node: a}
            exp_annotations:
              summary: The node plugin on a does not answer.
              description: Running pods keep their limits, but no new one starts there and nothing audits them.

  - name: a follower alone is no leader
    interval: 1m
    input_series:
      - {series: 'gpuslice_leader{instance="a"}', values: 1x9 stale}
      - {series: 'gpuslice_leader{instance="b"}', values: 0x20}
    alert_rule_test:
      - {alertname: GpusliceNoLeader, eval_time: 9m}
      - alertname: GpusliceNoLeader
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No controller leads.
              description: Pods with a budget stay Pending or are refused. Look at the Deployment gpuslice-controller.

  - name: a certificate fires in its last week
    interval: 1m
    input_series:
      # A week and ten minutes from the start.
      - {series: 'gpuslice_certificate_expiry_timestamp_seconds{instance="a"}', values: 605400x30}
    alert_rule_test:
      - {alertname: GpusliceCertificateExpiring, eval_time: 20m}
      - alertname: GpusliceCertificateExpiring
        eval_time: 27m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The webhooks' certificate expires within a week.
              description: Annotated pods are refused after that. The controller's log, or cert-manager's, says why it is not renewed.

  - name: a node that offers nothing fires alone
    interval: 1m
    input_series:
      - {series: 'gpuslice_node_offering_cards{node="a"}', values: 0x20}
      - {series: 'gpuslice_node_offering_cards{node="b"}', values: 1x20}
    alert_rule_test:
      - alertname: GpusliceNodeOffersNothing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, node: a}
            exp_annotations:
              summary: a offers no card.
              description: The node plugin's log says why.
      - {alertname: GpusliceNoCards, eval_time: 18m}

  - name: an install with no plugin and a pod that missed the webhook both fire
    interval: 1m
    input_series:
      - {series: 'gpuslice_unpatched_pods{instance="a"}', values: 2x20}
    alert_rule_test:
      - alertname: GpusliceNoCards
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: No node offers a card.
              description: Pods with a budget stay Pending. Check that the nodes have the labels in the chart's node.nodeSelector.
      - alertname: GpuslicePodsWithoutBudget
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Some annotated pods were created without the webhook, and have no budget.
              description: Create them again. Each has an event with the reason GpuBudgetMissing.
