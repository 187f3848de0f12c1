apiVersion: v2
name: web
version: 1.0.0
description: A small chart, which test.sh tests with `wherry test`.
