# Juggler with its own Kafka and Redis, on one machine. docs/deployment.md says how to use it.
name: juggler

services:
  worker:
    build: .
    command: [worker, "${DEFINITION:-hotels}"]
    environment:
      JUGGLER_KAFKA: kafka:19092
      JUGGLER_REDIS: redis://redis:6379
      JUGGLER_TOKEN: ${JUGGLER_TOKEN:?set it to a secret, which the dashboard will ask for}
    volumes:
      - ./models:/models:ro
    ports:
      - 127.0.0.1:6066-6081:6066 # each worker takes a free one
    depends_on:
      kafka: { condition: service_healthy }
      redis: { condition: service_healthy }
    init: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 20s
    restart: unless-stopped

  kafka:
    image: apache/kafka:4.4.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_LISTENERS: INSIDE://:19092,OUTSIDE://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,OUTSIDE://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false" # a producer must not create a topic before the worker does
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    volumes:
      - kafka:/var/lib/kafka/data
    ports:
      - 127.0.0.1:9092:9092
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]
      interval: 30s
      timeout: 20s
      start_period: 2m
    restart: unless-stopped

  redis:
    image: redis:8
    # One and a half times the journal's default cap.
    command: [redis-server, --appendonly, "yes", --appendfsync, always, --maxmemory, 768mb, --maxmemory-policy, noeviction]
    volumes:
      - redis:/data
    ports:
      - 127.0.0.1:6379:6379
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 5s
      start_period: 1m
    restart: unless-stopped

volumes:
  kafka:
  redis:
