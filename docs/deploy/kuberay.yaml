# Roost on KubeRay. First build an image with this checkout installed, and make the Secret:
#
#   FROM python:3.12
#   COPY . /opt/roost
#   RUN pip install --constraint /opt/roost/constraints.txt /opt/roost
#   ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
#
#   kubectl create secret generic roost --from-literal=RAY_AUTH_TOKEN=$(openssl rand -hex 32) \
#     --from-literal=ROOST_API_KEY=$(openssl rand -hex 32) \
#     --from-literal=ROOST_ADMIN_KEY=$(openssl rand -hex 32)
#
# Then apply this file, and start Roost:
#
#   kubectl exec service/roost -c ray -- serve deploy /etc/roost/serve.yaml
#
# llama.cpp is compiled for a machine's own cards and CPU, so the image cannot hold it. The first
# worker on each machine compiles it before Ray starts. That needs the image's g++, a Python
# package index, and driver 580 or later; `kubectl logs POD -c build-engine` shows how it went.
apiVersion: v1
kind: ConfigMap
metadata: {name: roost}
data:
  models.yaml: |
    models:
      smol: {source: "hf://HuggingFaceTB/SmolLM2-135M-Instruct", device: any}
  serve.yaml: |
    applications:
      - name: roost
        import_path: roost.deploy:application
        route_prefix: /llm  # On Serve's proxy, which has port 8000 of each pod.
        args: {config: /etc/roost/models.yaml, host: 0.0.0.0, port: 8080, autoscale: true}
  # Without such a file in its home folder, the head probes the cloud metadata services.
  ray_bootstrap_config.yaml: |
    provider: {type: kuberay}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: roost}
spec:
  rayVersion: "2.61.0"
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 60
    env: &environment
      - {name: RAY_AUTH_MODE, value: token}
      - name: RAY_AUTH_TOKEN
        valueFrom: {secretKeyRef: {name: roost, key: RAY_AUTH_TOKEN}}
      - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
      - {name: RAY_USAGE_STATS_REPORT_URL, value: nowhere}
      - {name: RAY_memory_monitor_refresh_ms, value: "0"}
      - {name: RAY_worker_niceness, value: "0"}
  headGroupSpec:
    rayStartParams: {object-store-memory: "200000000"}
    template:
      spec:
        containers:
          - name: ray
            image: registry.example.com/roost:0.1.0
            env: *environment
            envFrom: [{secretRef: {name: roost}}]
            resources: {limits: {cpu: "4", memory: 16Gi}}
            volumeMounts:
              - {name: roost, mountPath: /etc/roost}
              - name: roost
                mountPath: /root/ray_bootstrap_config.yaml
                subPath: ray_bootstrap_config.yaml
        volumes: [{name: roost, configMap: {name: roost}}]
  workerGroupSpecs:
    - groupName: gpu
      replicas: 1
      minReplicas: 1
      maxReplicas: 4
      rayStartParams: {object-store-memory: "200000000"}
      template:
        spec:
          restartPolicy: Never
          initContainers:
            - name: build-engine
              image: registry.example.com/roost:0.1.0
              command: [roost, doctor, --fix]
              resources: &worker {limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "1"}}
              volumeMounts: &cache [{name: cache, mountPath: /root/.cache}]
          containers:
            - name: ray
              image: registry.example.com/roost:0.1.0
              env: *environment
              resources: *worker
              volumeMounts: *cache
          # The build and the downloaded models outlast the pod.
          volumes: [{name: cache, hostPath: {path: /var/cache/roost, type: DirectoryOrCreate}}]
---
apiVersion: v1
kind: Service
metadata: {name: roost}
spec:
  # The autoscaler never removes the head, so clients use its gateway.
  selector: {ray.io/cluster: roost, ray.io/node-type: head}
  ports: [{name: http, port: 8000, targetPort: 8080}]
