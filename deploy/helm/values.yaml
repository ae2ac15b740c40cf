# Build the image from the repository's Dockerfile, and push it to your own registry.
image:
  repository: juggler
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# A preset's name, or the path of a file in one of `extraVolumes`.
definition: hotels
# The text of a definition, which replaces `definition`: --set-file definitionText=shop.toml
definitionText: ""

# Any setting of docs/settings.md, in lower case and without JUGGLER_.
settings:
  kafka: kafka:9092
  redis: redis://redis:6379

# Settings to keep in a Secret, such as kafka_password, token, or redis with a password. They override `settings`.
secrets: {}
# The name of your own Secret, whose keys are variables such as JUGGLER_TOKEN. It overrides both.
existingSecret: ""

# For certificates, token files and AWS variables.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

rank:
  replicas: 2 # more than the searches topic has partitions would be idle
  resources:
    requests: { cpu: "1", memory: 512Mi }
    limits: { memory: 1Gi }
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}

learn:
  replicas: 1
  resources:
    requests: { cpu: 500m, memory: 1Gi }
    limits: { memory: 4Gi }
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}

# Of the rank pods.
podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

service:
  port: 6066

serviceAccount:
  create: true
  name: "" # the release's name
  annotations: {} # such as eks.amazonaws.com/role-arn, for AWS_MSK_IAM

# No user id is set, so that OpenShift can assign one. The image runs under any.
podSecurityContext:
  runAsNonRoot: true
  seccompProfile: { type: RuntimeDefault }

# Both need the Prometheus Operator.
podMonitor:
  enabled: false
  labels: {}
prometheusRule:
  enabled: false # the rules cover all installations, so enable them in one release
  labels: {}
