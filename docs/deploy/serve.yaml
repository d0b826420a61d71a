# For `serve deploy docs/deploy/serve.yaml`, on a cluster whose nodes all have Roost installed.
proxy_location: Disabled  # Roost's gateways open their own port.
applications:
  - name: roost
    import_path: roost.deploy:application
    route_prefix: null
    args:
      config: ~/roost-models.yaml  # On the head.
      host: 127.0.0.1  # Beyond loopback, Ray on the head needs ROOST_API_KEY and ROOST_ADMIN_KEY.
      port: 8000
