# Moves a legacy MySQL or MariaDB database into Postgres. data/legacy.sql makes its tables.
# Run it again to resume, or on several machines at once to share the work: see docs/migrations.md.
name: legacy
extract:
  - type: mysql
    config:
      url: ${LEGACY_URL}
      mode: copy
      zero_dates: "null"
      tables:
        - { name: tbl_users, columns: [id, mail, active, last_login] }
        - tbl_products
        - { name: tbl_product_meta, filter: "owner_type = 'product'" }
        - tbl_orders

  # The steps below know the tables by their new names.
  - type: rename
    config:
      tables: { tbl_users: customers, tbl_products: products, tbl_product_meta: product_details, tbl_orders: orders }

  - { type: rename, config: { table: customers, columns: { mail: email } } }
  - { type: cast, config: { table: customers, columns: { active: boolean } } }

  - { type: cast, config: { table: products, columns: { price: "decimal(10,2)" } } }

  - { type: drop, config: { table: product_details, columns: [owner_type] } }
  - { type: rename, config: { table: product_details, columns: { owner_id: product_id, data: attributes } } }
  - { type: php_to_json, config: { table: product_details, columns: [attributes] } }

  - { type: filter, config: { table: orders, columns: { status: { forbidden: [test] } } } }
  - { type: rename, config: { table: orders, columns: { user_id: customer_id, created: created_at } } }
  - { type: cast, config: { table: orders, columns: { created_at: timestamptz }, formats: { created_at: "%s" } } }
consume:
  - { type: postgres, config: { url: "${TARGET_URL}" } }

# A damaged value does not stop the run. Its row is kept in the target's database, where every instance finds it.
on_error: dead_letter
dead_letters:
  store: { type: postgres, config: { url: "${TARGET_URL}" } }
