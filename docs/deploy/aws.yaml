# Roost on AWS: a small head that is the endpoint, and GPU workers that come and go with demand.
# Run `ray up docs/deploy/aws.yaml` from the root of the checkout; it needs boto3.
cluster_name: roost
auth_mode: token
max_workers: 4
# Counted from when Roost releases an empty node, which it does after 5 minutes.
idle_timeout_minutes: 1

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    max_workers: 0
    node_config:
      InstanceType: m6i.xlarge
      ImageId: ami-REPLACE  # Ubuntu with NVIDIA's driver and Python 3.11 or later.
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
    resources: {}
  gpu:
    min_workers: 1
    max_workers: 4
    node_config:
      InstanceType: g6.2xlarge
      ImageId: ami-REPLACE  # The same.
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 500}}]
    resources: {}

file_mounts:
  ~/roost-source/fit: fit
  ~/roost-source/placement: placement
  ~/roost-source/serve_apps: serve_apps
  ~/roost-source/roost: roost
  ~/roost-source/pyproject.toml: pyproject.toml
  ~/roost-source/constraints.txt: constraints.txt
  ~/roost-source/README.md: README.md
  ~/roost-source/LICENSE: LICENSE
  ~/roost-source/node: scripts/node
  ~/roost-source/models.yaml: models.yaml
rsync_exclude: ["**/__pycache__"]

setup_commands:
  - sh ~/roost-source/node install
head_setup_commands:
  - ~/roost-venv/bin/pip install boto3
worker_setup_commands:
  - ~/roost-venv/bin/roost doctor --fix  # Compiles llama.cpp: needs g++, and driver 580 or later.

head_start_ray_commands:
  # Copies models.yaml to ~/roost-models.yaml, or ends `ray up` if it has a mistake.
  - sh ~/roost-source/node accept
  - sh ~/roost-source/node start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
  - sh ~/roost-source/node serve ~/roost-models.yaml --host 0.0.0.0 --port 8000
  - sh ~/roost-source/node upgrade --url http://127.0.0.1:8000
worker_start_ray_commands:
  - sh ~/roost-source/node start --address=$RAY_HEAD_IP:6379
