image: web:1
replicas: 2
