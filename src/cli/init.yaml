# A mightyETL pipeline. It runs as it is:
#
#   mightyetl check FILE              lists every problem, and changes nothing
#   mightyetl run FILE --preview 10   shows the first rows, and writes nothing
#   mightyetl run FILE                runs it, or resumes it
#
# Paths start at this file's folder. ${NAME} comes from the environment, or from a .env file in that folder.
# `mightyetl schema` prints every type and key as a JSON Schema, for your editor.

# The first entry is the source. Each later one is a step.
extract:
  # Sample rows. Replace this entry with one of the sources below.
  - type: script
    config:
      code: |
        emit(#{ id: 1, name: "tea", price: 4.499 });
        emit(#{ id: 2, name: "pot", price: 24.9 });

  # - type: file
  #   config: { path: products.csv }
  # - type: sql
  #   config: { url: "${SOURCE_URL}", query: SELECT * FROM products }
  # - type: postgres                  # the existing rows, and then every change
  #   config: { url: "${SOURCE_URL}", tables: [public.products] }

  - type: rules
    config:
      upper: [name]
      round: { price: 2 }

# Every target gets every row.
consume:
  - type: stdout
  # - type: file
  #   config: { path: products.jsonl }
  # - type: sqlite
  #   config: { path: shop.db }
  # - type: postgres
  #   config: { url: "${TARGET_URL}" }
  # - type: kafka
  #   config: { brokers: "localhost:9092" }

# A bad record stops the run. To keep it for `mightyetl retry FILE` and go on:
# on_error: dead_letter
