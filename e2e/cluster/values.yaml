# The chart's values on the test cluster, whose driver is the simulator. See boot/cards.sh.
image:
  pullPolicy: Never
driver:
  handover: device-nodes
  libraryDir: /run/driver/lib
  deviceDir: /run/driver/dev
node:
  health: {recoverAfter: 5s}
  # So every test also shows that the audit evicts no honest pod.
  audit: {evict: true, grace: 5s}
translate:
  enabled: true
