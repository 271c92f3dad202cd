# Runs runlog with a single-process FoundationDB, for evaluation. See docs/deployment.md.
name: runlog

x-foundationdb: &foundationdb
  image: foundationdb/foundationdb:7.4.11

services:
  fdb:
    <<: *foundationdb
    hostname: fdb
    environment:
      FDB_CLUSTER_FILE_CONTENTS: &cluster runlog:runlog@172.28.74.2:4500
    networks:
      # The cluster file contains the coordinator's address, so the address must be static.
      default: {ipv4_address: 172.28.74.2}
    volumes: [fdb:/var/fdb/data]
    restart: unless-stopped

  # Creates the database on the first start, and writes runlog's copy of the cluster file.
  configure:
    <<: *foundationdb
    depends_on: [fdb]
    environment:
      CLUSTER: *cluster
    entrypoint:
      - sh
      - -ec
      - |
        echo "$$CLUSTER" >/cluster/fdb.cluster
        fdbcli -C /cluster/fdb.cluster --no-status --timeout 60 --exec 'configure new single ssd' || true
        fdbcli -C /cluster/fdb.cluster --no-status --timeout 60 --exec getversion
        chown -R 10001:10001 /cluster
    volumes: [cluster:/cluster]

  runlog:
    build: .
    depends_on:
      configure: {condition: service_completed_successfully}
    environment:
      RUNLOG_CONFIG: /etc/runlog/runlog.yaml
      RUNLOG_FDB: /cluster/fdb.cluster
      RUNLOG_MONITOR_LISTEN: 0.0.0.0:7471
      RUNLOG_ADMIN_KEY: ${RUNLOG_TOKEN:?set it to a key, such as the output of `openssl rand -hex 32`}
      OPENAI_API_KEY:
      ANTHROPIC_API_KEY:
    ports: ["127.0.0.1:7470:7470", "127.0.0.1:7471:7471"]
    volumes: ["./examples/compose:/etc/runlog:ro", "cluster:/cluster"]
    read_only: true
    tmpfs: [/tmp]
    stop_grace_period: 35s
    restart: unless-stopped

networks:
  default:
    ipam:
      config: [{subnet: 172.28.74.0/24, ip_range: 172.28.74.128/25}]

volumes:
  fdb:
  cluster:
