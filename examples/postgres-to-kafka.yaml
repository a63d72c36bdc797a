# mightyetl run examples/postgres-to-kafka.yaml
name: shop                      # names the slot, the publication and the checkpoint
extract:
  - type: postgres
    config:
      url: ${SOURCE_URL}        # from the environment, or a .env file beside this one
      tables: [public.orders]   # default: every table
      mode: copy_and_follow     # or copy, or follow
consume:
  - type: kafka
    config:
      brokers: ${KAFKA_BOOTSTRAP_SERVERS:-localhost:9092}
      topic_prefix: shop        # events go to shop.public.orders
