# Writes the answer to a query as CSV and as JSON Lines. It reads the database of csv-to-sqlite.yaml:
#
#   mightyetl run examples/csv-to-sqlite.yaml
#   mightyetl run examples/sql-to-files.yaml
extract:
  - type: sql
    config:
      url: sqlite:out/shop.db     # or postgres://user@host/database
      query: SELECT country, count(*) AS customers FROM customers GROUP BY country
      key: [country]
consume:
  - { type: file, config: { path: out/countries.csv } }
  - { type: file, config: { path: out/countries.jsonl } }
