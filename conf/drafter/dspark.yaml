name: dspark
