# The images that e2e/node.sh makes.
image: {repository: localhost/regatta, tag: first}
etcd:
  image: {repository: test/etcd, tag: "1"}
apiServer:
  image: {repository: test/kube-apiserver, tag: "1"}
  # It makes some watches fail on conda-forge's etcd 3.4.
  extraArgs: {feature-gates: WatchList=false}
kubeControllerManager:
  image: {repository: test/kube-controller-manager, tag: "1"}
