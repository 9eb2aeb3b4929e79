# PostgreSQL for the demo and the examples, for those who prefer Docker.
#
#   docker compose up --wait                postgresql://postgres:postgres@127.0.0.1:5432/postgres
#   docker compose --profile ha up --wait   also a standby on 5433, and PgBouncer on 6432
name: asyncpg-resilient

x-server: &server
  image: postgres:18
  healthcheck:
    # Check over TCP: the image accepts only local sockets while it initializes the database.
    test: [CMD, pg_isready, --host=127.0.0.1, --username=postgres]
    interval: 1s
    retries: 60

services:
  postgres:
    <<: *server
    command: [postgres, -c, hba_file=/etc/postgresql/pg_hba.conf, -c, wal_keep_size=256MB]
    environment:
      POSTGRES_PASSWORD: postgres
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["./docker/pg_hba.conf:/etc/postgresql/pg_hba.conf:ro"]

  # Promote it with: docker compose exec standby pg_ctl promote
  standby:
    <<: *server
    profiles: [ha]
    user: postgres
    command:
      - sh
      - -ec
      - |
        if [ ! -s "$$PGDATA/PG_VERSION" ]; then
          pg_basebackup --host=postgres --pgdata="$$PGDATA" --checkpoint=fast --write-recovery-conf
          chmod 700 "$$PGDATA"
        fi
        exec postgres
    environment:
      PGPASSWORD: postgres
    ports: ["127.0.0.1:5433:5432"]
    depends_on:
      postgres: { condition: service_healthy }

  # In transaction mode, so LISTEN needs a listen_dsn with port 5432.
  pgbouncer:
    profiles: [ha]
    build:
      context: docker
      dockerfile: pgbouncer.Dockerfile
    ports: ["127.0.0.1:6432:6432"]
    depends_on:
      postgres: { condition: service_healthy }
