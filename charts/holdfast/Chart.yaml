apiVersion: v2
name: holdfast
description: A Kubernetes operator for PostgreSQL, MySQL and etcd
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.32.0-0"
