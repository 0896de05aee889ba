# Members' kubeconfigs may authenticate to EKS with aws-iam-authenticator, as the IAM role of the servers' ServiceAccount.
# Regatta's image has no shell, so the command must be a static binary. Specify an image that contains it and `cp`.
serviceAccount:
  annotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/regatta
credentialCommands:
  providers:
    - name: eks
      servers: ["https://*.eks.amazonaws.com"]
      execConfig:
        apiVersion: client.authentication.k8s.io/v1beta1
        command: /tools/aws-iam-authenticator
        args: [token, -i, "*"]
controllerManager: &with-the-command
  extraInitContainers:
    - name: tools
      image: registry.example.com/aws-iam-authenticator:1
      command: [cp, /aws-iam-authenticator, /tools/]
      volumeMounts: [{name: tools, mountPath: /tools}]
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
  extraVolumes: [{name: tools, emptyDir: {}}]
  extraVolumeMounts: [{name: tools, mountPath: /tools, readOnly: true}]
aggregatedApiServer: *with-the-command
