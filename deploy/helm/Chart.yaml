apiVersion: v2
name: juggler
description: A streaming re-ranker for marketplace search, on your own Kafka and Redis
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.25.0-0"
