apiVersion: v2
name: workergate
description: Model servers as workers behind one gateway
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"  # for sidecars, which give the order of a stop
