apiVersion: v2
name: shop
description: An ordinary application that knows nothing of Regatta
version: 0.1.0
