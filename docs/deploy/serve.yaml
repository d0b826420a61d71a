# For `serve deploy docs/deploy/serve.yaml`, on a cluster whose nodes all have Roost installed.
# Serve's proxy serves Roost under /llm. It avoids port 8000, the default `port` of Roost's gateways.
http_options: {host: 127.0.0.1, port: 8001}
applications:
  - name: roost
    import_path: roost.deploy:application
    route_prefix: /llm
    args:
      config: ~/roost-models.yaml  # On the head. Each `serve deploy` reads it again.
      host: 127.0.0.1  # Beyond loopback, Ray on the head needs ROOST_API_KEY and ROOST_ADMIN_KEY.
