# See docs/deployment.md.

image:
  repository: ""  # required: where you pushed the image of infra/Dockerfile
  tag: ""         # by default the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

engine:
  url: ws://iii:49134
  namespace: ""   # the iii namespace, not the Kubernetes one

# A Secret of yours with the keys redis-url and nats-url, and if needed iii-token, s3-access-key and s3-secret-key.
existingSecret: turnpike

# Turnpike's configuration file, for all pods alike. The chart adds the pools' names to it.
# For pi or OpenCode, build the image with WITH_PI=true or WITH_OPENCODE=true, and name it in `agents` here.
config: {}

# `relay`, `web`, `handler` and each pool also take these keys of a container or a pod, as Kubernetes defines them:
#   env (as a map, each value a string or a `valueFrom`), envFrom, volumeMounts, volumes, nodeSelector, tolerations,
#   affinity, topologySpreadConstraints, priorityClassName, runtimeClassName, serviceAccountName, podLabels,
#   podAnnotations; and `image`, with any of the keys above.
relay:
  replicas: 2
  drainSeconds: 300  # how long a leaving relay goes on answering the calls that it holds
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1Gi}
  securityContext:
    readOnlyRootFilesystem: true
  # Requested unless `resources` names ephemeral-storage. The cache of workspaces (max_relay_cache_bytes) is in /tmp,
  # which is an emptyDir unless you mount another volume there.
  ephemeralStorage: 5Gi

# The web page. Whoever has its token can run commands on the handlers.
web:
  enabled: false
  # A Secret of yours with the key `token`, of 16 characters or more. Give it to no handler.
  existingSecret: turnpike-web
  names: []          # the host names of your Ingress or Gateway; `kubectl port-forward` needs none
  replicas: 1
  drainSeconds: 10
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1Gi}
  securityContext:
    readOnlyRootFilesystem: true
  ephemeralStorage: 5Gi  # for the same cache as a relay's

# What each pool has unless it says otherwise. Maps are merged, and lists replaced.
handler:
  slots: 4
  drainSeconds: 300
  autoscaling:
    enabled: true         # needs KEDA; without it, the pool has `replicas` handlers
    minReplicas: 0
    maxReplicas: 10
    pollingSeconds: 3     # part of the first turn's wait
    cooldownSeconds: 300  # how long the load must stay lower before handlers are stopped
  replicas: 1
  maxUnavailable: 1       # handlers that may be evicted at once
  dataVolume:             # caches and workspaces; losing it loses nothing that was saved
    emptyDir: {}
  resources:
    requests: {cpu: "1", memory: 2Gi}
    limits: {memory: 8Gi}  # for all slots together; past it, Kubernetes ends all of the handler's turns
  # Requested unless `resources` names ephemeral-storage. The cache gets 15% of it, and running turns the rest.
  # 10Gi is the most that GKE Autopilot gives; "" requests nothing.
  ephemeralStorage: 10Gi
  maxTurnMemory: ""       # such as 1800Mi; past it, a turn's largest command is killed and the other turns go on
  # A sandbox for each session. The pod then has a user namespace, an unmasked /proc, and no seccomp or AppArmor
  # profile unless its own podSecurityContext names one. That needs Kubernetes 1.33.
  sandbox:
    enabled: false
    allowedDomains: []
    mounts: []            # paths in the container that every sandbox sees; one that ends in :rw is writable
    variables: []         # names of the container's variables that every sandbox gets
    allowGitPush: false
    allowEngine: false
    keys:                 # mounted as files, so that a changed Secret needs no restart
      secret: ""
      names: []           # its keys, named as the variables are: ANTHROPIC_API_KEY, CODEX_API_KEY

# By name. `default: null` removes this one.
pools:
  default: {}

# For all pods, under their own `podSecurityContext` and `securityContext`.
podSecurityContext:
  runAsNonRoot: true
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}

networkPolicy:
  enabled: true
  # Who may reach the HTTP port: KEDA the relays', and Prometheus all.
  kedaNamespace: keda
  monitoringNamespace: monitoring
  # Who may reach the web page, as a policy's `from`: your ingress controller. `kubectl port-forward` needs no entry.
  webFrom: []
  # Where handlers, and so agents, may connect. By default anywhere but the addresses where clouds hand out
  # credentials. A narrower list must allow DNS, Redis, NATS and the model's API.
  handlerEgress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    - to:
        - namespaceSelector: {}
        - ipBlock: {cidr: 0.0.0.0/0, except: [169.254.0.0/16]}
        - ipBlock:
            cidr: "::/0"
            except: ["fe80::/10", "fd00:ec2::/32", "fd20:ce::254/128", "fd00:c1::a9fe:a9fe/128"]
  # Those of these addresses that handlers, and so agents, may reach all the same: for Bedrock, Vertex or S3.
  #   EKS Pod Identity:       [169.254.170.23/32, "fd00:ec2::23/128"]
  #   GKE Workload Identity:  [169.254.169.252/32, 169.254.169.254/32]
  cloudCredentials: []

# Objects for the Prometheus operator.
monitoring:
  podMonitor: false
  alerts: false  # alerts.yaml as a PrometheusRule; one release per Prometheus is enough
  labels: {}     # those that your Prometheus selects by

clusterDomain: cluster.local
