apiVersion: v2
name: webhook
description: Fail-closed webhooks that match the writes which Helm makes after them
version: 1.0.0
