# Authenticates hub users with OpenID Connect. Grant them RBAC permissions through a group, such as oidc:platform.
apiServer:
  extraArgs:
    oidc-issuer-url: https://login.example.com
    oidc-client-id: regatta
    oidc-username-claim: email
    oidc-groups-claim: groups
    oidc-groups-prefix: "oidc:"
