# See docs/deployment.md for explanations and examples.

# No image is published. Build one from the Dockerfile, push it, and set its repository here.
image:
  repository: runlog
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# `embedded`: one server on a persistent volume. `foundationdb`: any number of stateless servers.
store: embedded
replicas: 1

embedded:
  size: 10Gi
  # The default is the cluster's default storage class.
  storageClass: ""
  # An existing PersistentVolumeClaim to use instead of creating one.
  existingClaim: ""

foundationdb:
  # The key prefix. Installations with different prefixes can share a cluster.
  prefix: runlog
  # For Argo CD and `helm template`, which cannot list the running pods and therefore use the
  # Recreate strategy. Set this to 4 to enable rolling updates once every server has store format 4 or later.
  runningFormat: 0
  # The cluster file of an existing cluster, in a ConfigMap or a Secret.
  clusterFile:
    configMap: ""
    secret: ""
    key: cluster-file
  # Alternatively, create a FoundationDBCluster. This requires the official operator.
  cluster:
    create: false
    # The resource's spec. Its version must be 7.3 or 7.4, to match the image's client libraries.
    spec:
      version: 7.4.11
      databaseConfiguration:
        redundancy_mode: double

# `autoscaling` and `disruptionBudget` apply only to `store: foundationdb`.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  targetCPUUtilizationPercentage: 70
disruptionBudget:
  enabled: true
  maxUnavailable: 1

# The API key `admin`, which has full access to every tenant. Add restricted keys under `config.auth`.
auth:
  # A Secret that contains the key. If empty, the chart generates a key and keeps it across upgrades.
  existingSecret: ""
  key: key

tls:
  # A Secret with `tls.crt` and `tls.key`. If empty, tokens are sent unencrypted within the cluster.
  existingSecret: ""
  # The Secret's entry with the CA certificate that `helm test` and the workers trust. Set it to "" for a public CA.
  caKey: ca.crt
  # The host name that `helm test` and the workers connect to. The certificate must be valid for it.
  # The default is SERVICE.NAMESPACE.svc.
  serverName: ""

# The contents of runlog.yaml. Do not put secrets here: refer to a variable, and set it with `env` or `envFrom`.
config: {}
# Files to mount next to runlog.yaml, keyed by file name: agents, tool scripts and reply scripts.
files: {}

# The environment and resources of the server container, in Kubernetes format.
env: []
envFrom: []
resources:
  requests:
    cpu: 250m
    memory: 256Mi

log:
  filter: warn,runlog=info
  format: json

# The grace period for calls in flight when a pod stops.
drainSeconds: 25

service:
  type: ClusterIP
  port: 7470
  annotations: {}

# Two Ingresses for one host, one for gRPC and one for HTTP and SSE. Both use TLS.
ingress:
  enabled: false
  host: ""
  # The default is the cluster's default ingress class.
  className: ""
  # A Secret with the host's certificate. If empty, the controller uses its default certificate.
  existingSecret: ""
  # Added to the chart's annotations for Traefik and ingress-nginx: on both Ingresses, and on gRPC's only.
  annotations: {}
  grpcAnnotations: {}

# Restricts connections to the servers. The release's own pods can always connect.
networkPolicy:
  enabled: false
  # Lists of NetworkPolicy peers that may use the Service's port, and the monitor port.
  clients: []
  monitors: []
  # NetworkPolicy egress rules. If there are any, they must allow DNS, the store and the providers.
  egress: []

# A Deployment for each of your own workers, keyed by name. Only `image` is required.
workers: {}
#   billing:
#     image: registry.example.com/billing:1.0
#     replicas: 1
#     # The permissions of the worker's API key.
#     tenant: default
#     scopes: [work, define]
#     # A Secret with the key in the entry `key`. If empty, the chart generates a key and keeps it across upgrades.
#     existingSecret: ""
#     # How long the worker's own drain may take. The pod's grace period is 5 s longer.
#     drainSeconds: 25
#     # `command`, `args`, `env`, `envFrom` and `resources` are the container's. `pod` and `container` are overrides, as below.

# A ServiceMonitor for the Prometheus operator.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}

# Overrides for the pod template and the server container. Maps are merged, and lists are appended.
pod: {}
container: {}
