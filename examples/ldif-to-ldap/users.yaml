# Moves users from another directory's export into OpenLDAP, in stages. `run`, beside this file, tries it out.
name: users
staging:
  brokers: ${KAFKA_BROKERS}
  topic: ${TOPIC:-users}
extract:
  - { type: file, config: { path: users.ldif } }
  - { type: dn, config: { move: { "dc=old,dc=test": "dc=example,dc=org" } } }
  - type: validate
    config:
      columns:
        mail: { pattern: '[a-z0-9]+@(${MAIL_DOMAINS:-example\.org})' }
  - type: attributes
    config:
      when: { objectClass: { equals: inetOrgPerson } }
      set: { cn: "{{ givenName }} {{ sn }}" }
consume:
  - type: ldap
    config:
      url: ${LDAP_URL}
      ca_file: ${LDAP_CA_FILE}
      bind_dn: cn=admin,dc=example,dc=org
      password: ${LDAP_PASSWORD}
      parent_wait: 3s
limits:
  commit_interval: ${COMMIT_INTERVAL:-500ms}
