image:
  repository: localhost/space
database:
  bundled: {enabled: true}
objectStore:
  bundled: {enabled: true}
sandboxes:
  cpuShare: 0.25
settings:
  pool_size: 1
