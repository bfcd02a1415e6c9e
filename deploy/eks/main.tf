# A reference to start from. Its state holds the database's password: keep that private.

terraform {
  required_version = ">= 1.8"
  required_providers {
    aws    = { source = "hashicorp/aws", version = "~> 6.0" }
    random = { source = "hashicorp/random", version = "~> 3.6" }
  }
}

provider "aws" {
  region = var.region
}

variable "name" {
  type    = string
  default = "space"
}

variable "region" {
  type = string
}

variable "vpc_id" {
  type = string
}

variable "subnet_ids" {
  description = "Private subnets in two or more zones, with NAT, and an address to spare for each sandbox."
  type        = list(string)
}

variable "admin_cidrs" {
  description = "Who may reach the Kubernetes API from outside the VPC."
  type        = list(string)
}

variable "sandbox_instance_type" {
  description = "Bare metal, for KVM. One type, since a snapshot wakes only on the same CPU features."
  type        = string
  default     = "m6i.metal"
}

variable "sandbox_nodes" {
  type    = number
  default = 2
}

# The chart's worker account, for a release named space in the namespace space.
variable "worker_account" {
  type    = string
  default = "space:space-worker"
}

output "values" {
  description = "For Helm, after values.yaml."
  value = yamlencode({
    objectStore = { url = "s3://${aws_s3_bucket.objects.bucket}", region = var.region }
    worker      = { serviceAccountAnnotations = { "eks.amazonaws.com/role-arn" = aws_iam_role.worker.arn } }
  })
}

output "database_url" {
  description = "For the Secret space-database."
  value       = "postgresql://space:${random_password.database.result}@${aws_db_instance.this.endpoint}/space?sslmode=require"
  sensitive   = true
}
