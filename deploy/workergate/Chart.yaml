apiVersion: v2
name: workergate
description: Model servers as workers behind one gateway
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.29.0-0"  # for sidecars, which give the order of a stop
