# docs/docker.md says how to start it. Ports are published on the host's loopback only.
name: branchwise

x-service: &service
  image: branchwise:${TARGET:-cpu}
  build: { context: .., dockerfile: docker/Dockerfile, target: "${TARGET:-cpu}" }
  init: true
  restart: unless-stopped

x-engine: &engine
  <<: *service
  environment:
    MLFLOW_TRACKING_URI: http://mlflow:5000
    PREFECT_API_URL: http://prefect:4200/api
    BRANCHWISE_LOGINS: /logins # where those two servers put the logins that they generate
    HF_TOKEN: # these three come from your shell, if they are set
    BRANCHWISE_MODEL_API_KEY:
    BRANCHWISE_VERIFIER_API_KEY:
    BRANCHWISE_API_KEY: ${BRANCHWISE_API_KEY:?Set it to the key that clients will send}
  volumes: [state:/state, sockets:/sockets, "logins:/logins:ro", "./conf:/conf:ro", "./data:/data:ro"]

services:
  gateway:
    <<: *engine
    command: [branchwise-deploy-and-wait, --config-dir, /conf, +site=compose]
    ports: ["127.0.0.1:8000:8000"]
    shm_size: 1gb # for the ranks of tensor_parallel
    stop_grace_period: 6m # longer than serve.deadline
    depends_on:
      mlflow: { condition: service_healthy }
      prefect: { condition: service_healthy }
      prm-workers: { condition: service_healthy }

  prm-workers:
    <<: *service
    command: [branchwise, host-verifiers, /sockets/verifiers]
    volumes: [state:/state, sockets:/sockets]
    healthcheck: { test: [CMD, test, -S, /sockets/verifiers], interval: 5s, start_period: 3m }

  schedule:
    <<: *engine
    command: [branchwise, schedule, verifier=prm, --config-dir, /conf, +site=compose]
    network_mode: service:gateway # a deployment is changed through its loopback
    healthcheck: { test: [CMD, branchwise-probe, "http://prefect:4200/api/health"] }
    depends_on:
      gateway: { condition: service_healthy, restart: true }

  mlflow:
    <<: *service
    command: [branchwise, ui, mlflow, --host=0.0.0.0]
    environment:
      PGPASSWORD: &password ${POSTGRES_PASSWORD:?Set it to a password for the database}
      BRANCHWISE_LOGINS: /logins
      MLFLOW_TRACKING_URI: postgresql+psycopg2://branchwise@postgres/mlflow
      MLFLOW_ARTIFACTS_DESTINATION: /artifacts
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:5000,localhost:5000,127.0.0.1:5000
    volumes: [artifacts:/artifacts, logins:/logins]
    ports: ["127.0.0.1:5000:5000"]
    healthcheck: { test: [CMD, branchwise-probe, "http://127.0.0.1:5000/health"], interval: 10s, start_period: 3m }
    depends_on: &database
      postgres: { condition: service_healthy }

  prefect:
    <<: *service
    command: [branchwise, ui, prefect, --host=0.0.0.0]
    environment:
      PGPASSWORD: *password
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://branchwise@postgres/prefect
      BRANCHWISE_LOGINS: /logins
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /state/prefect-ui # the package's own folder is root's
    volumes: [logins:/logins]
    ports: ["127.0.0.1:4200:4200"]
    healthcheck: { test: [CMD, branchwise-probe, "http://127.0.0.1:4200/api/health"], interval: 10s, start_period: 3m }
    depends_on: *database

  postgres:
    image: postgres:15
    restart: unless-stopped
    environment: { POSTGRES_USER: branchwise, POSTGRES_PASSWORD: *password }
    volumes: [database:/var/lib/postgresql/data, "./databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro"]
    healthcheck: { test: [CMD, pg_isready, --host=127.0.0.1, --username=branchwise], interval: 5s }

volumes: { state: {}, sockets: {}, logins: {}, artifacts: {}, database: {} }
