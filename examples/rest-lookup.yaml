# Adds each customer's country from a JSON API. Any web server can play the API:
#
#   python3 -m http.server --bind 127.0.0.1 --directory examples/data/api 8000 &
#   mightyetl run examples/rest-lookup.yaml
extract:
  - { type: file, config: { path: data/customers.csv } }
  - type: http
    config:
      url: ${COUNTRIES_URL:-http://127.0.0.1:8000}/countries/{{ country }}.json
      lookup: { prefix: country_, cache: 1000 }
consume:
  - type: stdout
