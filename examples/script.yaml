# Turns each order into a row for each of its items.
#
#   mightyetl run examples/script.yaml
extract:
  - { type: file, config: { path: data/orders.jsonl } }
  - { type: script, config: { file: order-lines.rhai } }
consume:
  - type: stdout
