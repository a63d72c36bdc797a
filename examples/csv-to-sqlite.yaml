# Cleans a CSV file and loads it into the table `customers` of out/shop.db.
#
#   mightyetl run examples/csv-to-sqlite.yaml --preview 3
#   mightyetl run examples/csv-to-sqlite.yaml
extract:
  - { type: file, config: { path: data/customers.csv } }
  - { type: cast, config: { columns: { id: integer, joined: date, spent: decimal } } }
  - { type: key, config: { columns: [id] } }
  - { type: rules, config: { lower: [email], upper: [country], round: { spent: 2 } } }
  - { type: filter, config: { columns: { spent: { min: 1 } } } }
consume:
  - { type: sqlite, config: { path: out/shop.db } }
