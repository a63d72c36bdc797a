name: legacy
extract:
  - { type: mysql, config: { url: "${SOURCE_URL}", mode: copy } }
  - { type: php_to_json, config: { table: tbl_attribute, columns: [data] } }
  - { type: filter, config: { table: tbl_order, columns: { status: { forbidden: [deleted] } } } }
  - { type: rename, config: { table: tbl_attribute, columns: { owner_id: product_id } } }
  - { type: rename, config: { table: tbl_order_item, columns: { owner_id: product_id } } }
  - { type: rename, config: { table: tbl_order, columns: { cust_id: customer_id } } }
  - type: rename
    config:
      tables: { tbl_customer: customers, tbl_attribute: attributes, tbl_order: orders, tbl_order_item: order_items }
consume:
  - { type: postgres, config: { url: "${TARGET_URL}" } }
